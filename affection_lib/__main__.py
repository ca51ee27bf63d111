"""`python -m affection_lib` is the `affection` command."""

from affection_lib.cli import main

if __name__ == "__main__":
    main()
