"""`python -m ppl_its` is `ppl-its`."""

from ppl_its.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
