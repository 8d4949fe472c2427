"""With this folder on the import path, a rehearsal's sites take the stand-ins of races/masks.py."""

import sys

if "site-job" in sys.orig_argv:
    from races.masks import at_a_site

    at_a_site()
