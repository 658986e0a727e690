import sys

from grpo_launch.cli import main

sys.exit(main())
