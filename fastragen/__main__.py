import sys

from fastragen.cli import main

sys.exit(main())
