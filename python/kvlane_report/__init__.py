"""Compares and draws what kvlane-bench has measured. `kvlane-bench` runs it; it has no API.

It never imports kvlane. Only `charts` and `page` need more than the standard library.
"""
