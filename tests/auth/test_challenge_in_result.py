"""Servers that take every request, and ask for a login in a failed result's `_meta`."""

import asyncio

import pytest

import di_mcp
from tests.auth.mocks import token_of
from tests.auth.users import ANN

NO_SCOPE = 'Bearer error="insufficient_scope"'


def ask_in_results(site, challenge=('Bearer scope="mail"',), is_satisfied=None):
    """Return the list of the calls that were answered with the challenge."""
    refused, is_satisfied = [], is_satisfied or site.valid.__contains__

    def serve(exchange):
        if "/.well-known/" in exchange.path:
            return site.protect(exchange)
        if exchange.method != "tools/call" or is_satisfied(token_of(exchange)):
            return False
        refused.append(exchange)
        result = {"content": [], "isError": True, "_meta": {"mcp/www_authenticate": challenge}}
        return exchange.respond(200, exchange.result(result))

    site.mcp.intercept = serve
    return refused


@pytest.mark.anyio
@pytest.mark.parametrize("challenge", [[NO_SCOPE], "Bearer"])
async def test_calls_that_had_no_token_share_one_login_and_are_sent_again(make, site, challenge):
    ask_in_results(site, challenge)
    client = make({"srv": site.person()}).clients()["srv"]
    results = await asyncio.gather(*(client.call_tool("count") for _ in range(5)))
    assert (sorted(each.text for each in results), len(site.logins)) == (list("12345"), 1)


def test_a_user_is_sent_to_a_login_with_the_results_scopes(worker, site):
    ask_in_results(site)
    app = worker()
    with pytest.raises(di_mcp.LoginRequiredError) as raised:
        app.token(ANN)
    assert (raised.value.may_have_run, app.look_up(ANN)) == (False, ({"wiki"}, {}))
    app.log_in(ANN)
    assert site.valid[app.token(ANN)] == ["mail"]


@pytest.mark.parametrize("retry", [[], ["count"]])
def test_a_call_that_had_a_token_may_have_run_so_only_the_token_is_renewed(make, site, retry):
    ask_in_results(site)
    client = make({"srv": site.person() | {"tools": {"retry": retry}}}).sync_clients()["srv"]
    client.call_tool("count")
    site.valid.clear()
    assert client.call_tool("count").is_error is not bool(retry)
    assert client.call_tool("count").text == str(2 + len(retry))
    assert site.grant_types() == ["authorization_code", "refresh_token"]


def test_a_login_that_is_required_after_a_call_with_a_token_says_that_it_may_have_run(worker, site):
    app = worker()
    app.log_in(ANN)
    ask_in_results(site, [f'{NO_SCOPE}, scope="write"'], lambda token: False)
    with pytest.raises(di_mcp.LoginRequiredError, match="lacks the scope write") as raised:
        app.token(ANN)
    assert raised.value.may_have_run


@pytest.mark.parametrize(("challenge", "calls"), [(["Bearer"], 2), ([NO_SCOPE], 2), ([7], 1), ([], 1)])
def test_a_server_that_is_never_satisfied_gets_one_repeat_at_most(connect, site, challenge, calls):
    refused = ask_in_results(site, challenge, lambda token: False)
    client = connect(site.service(), tools={"retry": ["count"]})
    assert client.call_tool("count").is_error
    assert (len(refused), len(site.grants)) == (calls, calls - 1)
    assert client.call_tool("count").is_error
    assert len(site.grants) == (2 if challenge == ["Bearer"] else calls - 1)


def test_a_tasks_result_sends_its_user_to_a_login(worker, site):
    result = {"content": [], "isError": True, "_meta": {"mcp/www_authenticate": "Bearer"}}
    answers = {
        "tools/call": {"resultType": "task", "taskId": "t", "status": "completed"},
        "tasks/get": {"taskId": "t", "status": "completed", "result": result},
    }
    ask_in_results(site)
    others = site.mcp.intercept
    site.mcp.intercept = lambda x: (
        x.respond(200, x.result(answers[x.method])) if x.method in answers else others(x)
    )
    with pytest.raises(di_mcp.LoginRequiredError) as raised:
        worker().token(ANN)
    assert raised.value.may_have_run
