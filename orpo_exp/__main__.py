import sys

from orpo_exp.cli import main

if __name__ == "__main__":
    sys.exit(main())
