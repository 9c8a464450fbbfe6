import sys

from orpo_exp.allocator import restart_with_huge_pages

if __name__ == "__main__":
    restart_with_huge_pages()  # Before the slow imports.
    from orpo_exp.cli import main

    sys.exit(main())
