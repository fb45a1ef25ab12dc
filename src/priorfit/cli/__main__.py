"""`python -m priorfit.cli`."""

from priorfit.cli import main

if __name__ == "__main__":
    main()
