"""Writes typed classes for pinned tools. docs/typed-classes.md describes what comes out."""

from di_mcp.codegen.file import is_current, refuse_foreign_file, write_module
from di_mcp.codegen.module import render_module

__all__ = ["is_current", "refuse_foreign_file", "render_module", "write_module"]
