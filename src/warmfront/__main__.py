import sys

from warmfront.cli import main

sys.exit(main())
