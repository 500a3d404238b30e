"""`python -m jaxdata`."""

from jaxdata.cli import main

if __name__ == "__main__":
    main()
