"""The program that the conformance suite grades. It uses the public API and settings alone."""

import asyncio
import json
import os
import re
import sys

import httpx

import di_mcp

SCENARIO = os.environ["MCP_CONFORMANCE_SCENARIO"]
GIVEN = json.loads(os.environ.get("MCP_CONFORMANCE_CONTEXT", "{}"))
# The exit code of an error from di-mcp, which run.py tells from a crash.
REFUSED = 3


async def approve(url):
    """Stand in for a person: the mocks redirect at once."""
    async with httpx.AsyncClient(trust_env=False, verify=False) as browser:  # plain http, so load no CAs
        return (await browser.get(url)).headers["location"]


def oauth_settings():
    oauth = {key: GIVEN[key] for key in ("client_id", "client_secret", "signing_algorithm") if key in GIVEN}
    oauth |= {"token_store": di_mcp.MemoryTokenStore(), "dpop": "dpop" in SCENARIO}
    if "private_key_pem" in GIVEN:
        oauth["private_key"] = GIVEN["private_key_pem"]
    if "client-credentials" in SCENARIO:
        return oauth | {"grant": "client_credentials"}
    if "valid_jwt" in GIVEN:
        return oauth | {"grant": "jwt_bearer", "assertion": GIVEN["valid_jwt"]}
    if "idp_id_token" in GIVEN:
        provider = {"token_endpoint": GIVEN["idp_token_endpoint"], "client_id": GIVEN["idp_client_id"]}
        return oauth | {
            "grant": "token_exchange",
            "assertion": GIVEN["idp_id_token"],
            "identity_provider": provider,
        }
    return oauth | {
        "authorize": approve,
        "client_metadata_url": "https://conformance-test.local/client-metadata.json",
    }


def accept(info, params):
    fields = params.requested_schema.get("properties", {})
    return {"action": "accept", "content": {"confirmed": True} if "confirmed" in fields else {}}


def sample(info, params):
    return {"role": "assistant", "model": "none", "content": {"type": "text", "text": "Yes."}}


def calls_for(tools):
    schemas = {tool.name: tool.input_schema for tool in tools}
    if "toolCalls" in GIVEN:
        return [(call["name"], call["arguments"]) for call in GIVEN["toolCalls"]]
    if "json_schema_echo" in schemas:
        return [("json_schema_echo", {"schema": schemas["json_schema_2020_12_tool"]})]
    if SCENARIO == "json-schema-ref-no-deref":
        return []
    return [(name, {"a": 2, "b": 3} if name == "add_numbers" else {}) for name in schemas]


async def load_skills(client):
    """Do what a host does: list, and read a skill's files only once the model asks for it."""
    for skill in await client.list_skills():
        if not SCENARIO.endswith("no-prefetch"):
            await client.read_skill(skill)
            for path in skill.files:
                await client.read_skill(skill, path)


async def as_an_operator(url):
    """Where credentials need an issuer, paste the one that the error shows."""
    try:
        await main(url)
    except di_mcp.AuthError as error:
        if not (named := re.search(r"set `auth.oauth.issuer` to (http\S+)$", error.fix or "")):
            raise
        await main(url, issuer=named[1])


async def main(url, **oauth):
    handlers = di_mcp.Handlers(elicitation=accept, sampling=sample, roots=[])
    auth = {"oauth": oauth_settings() | oauth} if SCENARIO.startswith("auth/") else None
    async with di_mcp.MCPClient("suite", url=url, auth=auth, handlers=handlers) as client:
        if SCENARIO.startswith("sep-2640-"):
            await load_skills(client)
            return
        for name, arguments in calls_for(await client.list_tools()):
            await client.call_tool(name, arguments)
        if SCENARIO == "http-standard-headers":
            for resource in await client.list_resources():
                await client.read_resource(resource.uri)
            for prompt in await client.list_prompts():
                await client.get_prompt(prompt.name)


if __name__ == "__main__":
    try:
        asyncio.run(as_an_operator(sys.argv[-1]))
    except di_mcp.MCPError as error:
        print(f"{type(error).__name__}: {error}", file=sys.stderr)
        sys.exit(REFUSED)
