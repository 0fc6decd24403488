"""How results name the platform that they come from."""

import platform
import sys

PLATFORM = f"{platform.system().lower()}-{platform.machine().lower()}-py{sys.version_info[0]}.{sys.version_info[1]}"
