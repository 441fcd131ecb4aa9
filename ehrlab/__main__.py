import sys

from ehrlab.cli import main

sys.exit(main())
