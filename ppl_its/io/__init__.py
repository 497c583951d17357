"""Tables in and out: one reader for logs as people keep them, and safe text and CSV."""

from ppl_its.io.log import Log
from ppl_its.io.reading import example_log, read_log
from ppl_its.io.text import printable, write_csv

__all__ = ["Log", "example_log", "printable", "read_log", "write_csv"]
