"""Tables in and out: one reader for logs as people keep them, and safe CSV."""

from ppl_its.io.encoding import Encoded, Encoding
from ppl_its.io.log import Log
from ppl_its.io.reading import example_log, read_log, read_with
from ppl_its.io.writing import write_csv

__all__ = [
    "Encoded",
    "Encoding",
    "Log",
    "example_log",
    "read_log",
    "read_with",
    "write_csv",
]
