import sys

from compile_paged.cli import main

sys.exit(main())
