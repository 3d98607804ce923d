"""Adapters for web frameworks, agent frameworks and model APIs. Import the one that you need.

The public modules are `asgi`, `functions`, `langchain`, `model_apis`, `openai_agents`, `pydantic_ai`
and `server`.
"""
