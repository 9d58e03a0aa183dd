"""`python -m probekit`, which is how torchrun starts it."""

from probekit.cli.app import main

if __name__ == "__main__":
    main()
