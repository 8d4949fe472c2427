"""Carrying opaque bytes between a coordinator and its sites, over NVIDIA FLARE.

`kits`, `serve` and `carrier` are the way in. They never import nvflare: it runs only in processes that start
in `child`, so its threads, its logging and our changes to it stay out of the caller's interpreter.
"""
