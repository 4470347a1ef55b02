"""Looks for silent training bugs in the script's process. See docs/bugs.md.

`looks` decides which steps are looked at, and shows them to the checks in the other files. A check
writes only what it has seen. The words for it are in `analysis/findings/bugs.py`.
"""
