"""Tells what a sample did to a disk, without mounting it. docs/report.md describes the result.

`examine` runs the steps: `disks` finds the volumes, `walk` finds the changes on each, `saving` copies their content,
and `rules` scans it. Those modules treat the disk as hostile, and leave all parsing of it to a `worker` process.
"""
