"""Typed classes for the reference servers."""

import subprocess
import sys

import pytest

from tests.codegen.support import assert_mypy_accepts, generate, methods
from tests.support.helpers import cli

pytestmark = pytest.mark.interop

USE = """
from typing import assert_type

from reference import SyncEverythingTools, SyncFilesTools, SyncGitTools


def use(files: SyncFilesTools, everything: SyncEverythingTools, git: SyncGitTools) -> None:
    assert_type(files.edit_file(path="a", edits=[{"oldText": "a", "newText": "b"}]).content, str)
    assert_type(everything.get_structured_content(location="Chicago").temperature, float)
    files.edit_file(path="a", edits=[{"oldText": "a"}])  # type: ignore[typeddict-item]
    everything.get_sum(a="1", b=2)  # type: ignore[arg-type]
    git.git_add(repo_path=".", files="a")  # type: ignore[arg-type]
"""


@pytest.fixture
def clients(npm_bin, tmp_path):
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.com"]
    subprocess.run(["git", "init", "--quiet"], check=True)
    subprocess.run(["git", *identity, "commit", "--quiet", "--allow-empty", "-m", "Begin"], check=True)
    return {
        "files": {"command": str(npm_bin / "mcp-server-filesystem"), "args": [str(tmp_path)]},
        "everything": {"command": str(npm_bin / "mcp-server-everything")},
        "git": {"command": sys.executable, "args": ["-m", "mcp_server_git", "--repository", str(tmp_path)]},
    }


def test_every_tool_has_a_method_that_mypy_accepts(clients, make, tmp_path):
    typed = generate(tmp_path, clients, "reference")
    for client, connection in make(clients).sync_clients().items():
        offered = {tool.name.replace("-", "_") for tool in connection.list_tools()}
        assert len(offered) > 10
        assert methods(getattr(typed, f"{client.title()}Tools")).keys() == offered
    (tmp_path / "use.py").write_text(USE)
    assert_mypy_accepts(typed.__file__, tmp_path / "use.py")
    assert cli("lock").returncode == 0
    assert cli("generate", "--output", "reference.py", "--check").stdout == "reference.py matches mcp.lock.\n"


def test_the_methods_work(clients, make, tmp_path):
    typed, container = generate(tmp_path, clients, "reference"), make(clients)
    provider, called = container.sync_tools(), set()
    container.events().tool_called.connect(lambda _, call, **__: called.add(call.name), weak=False)
    use_files(typed.SyncFilesTools(provider), tmp_path / "notes")
    use_git(typed.SyncGitTools(provider), str(tmp_path))
    use_everything(typed.SyncEverythingTools(provider))
    assert called == {callback.name for callback in provider.get_tool_callbacks()}


def use_files(files, folder):
    draft, note, path = str(folder / "draft.txt"), str(folder / "note.txt"), str(folder)
    files.create_directory(path=path)
    files.write_file(path=draft, content="one\ntwo\n")
    files.move_file(source=draft, destination=note)
    assert "+three" in files.edit_file(path=note, edits=[{"oldText": "two", "newText": "three"}]).content
    assert files.read_text_file(path=note, head=1).content == "one"
    assert files.read_file(path=note).content == "one\nthree\n"
    assert "three" in files.read_multiple_files(paths=[note]).content
    (folder / "dot.png").write_bytes(b"\0\1\2")
    assert files.read_media_file(path=str(folder / "dot.png")).content[0].data == "AAEC"
    assert "note.txt" in files.list_directory(path=path).content
    assert "note.txt" in files.list_directory_with_sizes(path=path, sortBy="size").content
    assert "note.txt" not in files.directory_tree(path=path, excludePatterns=["*.txt"]).content
    assert "note.txt" in files.search_files(path=path, pattern="*.txt").content
    assert "size: 10" in files.get_file_info(path=note).content
    assert folder.parent.name in files.list_allowed_directories().content


def use_git(git, path):
    assert "notes" in git.git_status(repo_path=path).text
    git.git_create_branch(repo_path=path, branch_name="work", base_branch=None)
    git.git_checkout(repo_path=path, branch_name="work")
    assert "* work" in git.git_branch(repo_path=path, branch_type="local").text
    git.git_reset(repo_path=path)
    git.git_add(repo_path=path, files=["notes/note.txt"])
    assert "+three" in git.git_diff_staged(repo_path=path, context_lines=0).text
    assert "three" not in git.git_diff_unstaged(repo_path=path).text
    git.git_commit(repo_path=path, message="Add a note")
    assert "+three" in git.git_diff(repo_path=path, target="HEAD~1").text
    assert "Add a note" in git.git_show(repo_path=path, revision="HEAD").text
    assert "Begin" not in git.git_log(repo_path=path, max_count=1).text


def use_everything(everything):
    assert "hello" in everything.echo(message="hello").text
    assert "5" in everything.get_sum(a=2, b=3).text
    assert isinstance(everything.get_structured_content(location="Chicago").temperature, float)
    assert "[image" in everything.get_annotated_message(messageType="debug", includeImage=True).text
    assert "[image" in everything.get_tiny_image().text
    assert "PATH" in everything.get_env().text
    assert everything.get_resource_links(count=2).text.count("[resource link") == 2
    assert "Resource 2" in everything.get_resource_reference(resourceId=2, resourceType="Text").text
    # Without `data` the server would download a file.
    assert "a.gz" in everything.gzip_file_as_resource(name="a.gz", data="data:text/plain,a").text
    assert "completed" in everything.trigger_long_running_operation(duration=0.1, steps=1).text
    assert "tea" in everything.simulate_research_query(topic="tea").text
    for toggle in (everything.toggle_simulated_logging, everything.toggle_subscriber_updates):
        assert "Started" in toggle().text
        assert "Stopped" in toggle().text
