site_name: di-mcp
docs_dir: ../docs
site_dir: ../site
theme: {name: readthedocs}
validation: {omitted_files: warn, anchors: warn}
markdown_extensions: [tables, pymdownx.superfences, toc]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [..]
          options:
            show_source: false
            show_root_heading: true
            heading_level: 3
            inherited_members: [name, settings, events, state, is_alive, info, start, close,
                                client_name, original_name, description, input_schema, tool]
nav:
  - Tutorial: index.md
  - Configure:
      - configuration.md
      - settings.md
      - dialects.md
  - Authenticate:
      - authentication.md
      - oauth-services.md
      - oauth-people.md
      - acting-for-a-user.md
      - web-logins.md
      - oauth-tokens.md
      - token-stores.md
      - identity-providers.md
      - tls.md
  - Use:
      - injection.md
      - tools.md
      - tenants.md
      - connections.md
      - catalog.md
      - clients.md
      - skills.md
      - signals.md
      - interceptors.md
      - typed-classes.md
      - testing.md
      - cli.md
  - Integrate:
      - integrations/index.md
      - integrations/fastapi.md
      - integrations/flask-django-celery.md
      - integrations/notebooks.md
      - integrations/pydantic-ai.md
      - integrations/openai-agents.md
      - integrations/langchain.md
      - integrations/functions.md
      - integrations/model-apis.md
      - integrations/repairs.md
      - serving.md
  - Operate:
      - timeouts.md
      - limits.md
      - reverse-proxy.md
      - lock.md
      - reload.md
      - workers.md
      - observability.md
      - security.md
      - errors.md
  - Reference:
      - api.md
      - changelog.md
      - migrating.md
      - performance.md
      - conformance.md
      - architecture.md
      - contributing.md
