"""Regenerate the files that derive from the source: the manifest, the recorded losses, and the manual's tables."""

import subprocess
import sys

if __name__ == "__main__":
    # scripts.losses writes the manifest first, and takes --force.
    for arguments in (["scripts.losses", *sys.argv[1:]], ["scripts.docs"]):
        if exit_code := subprocess.call([sys.executable, "-m", *arguments]):
            sys.exit(exit_code)
