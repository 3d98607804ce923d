"""The `di-mcp` command."""


def main() -> None:
    from di_mcp.cli.app import app

    app(prog_name="di-mcp")
