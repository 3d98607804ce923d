# yaml-language-server: $schema=mcp.schema.json
#
# Every key, to copy from; the servers are made up. docs/settings.md gives each key's default.
# The environment overrides any of them: DI_MCP_CLIENTS__GITHUB__TIMEOUT=10s.

import: []                      # files to read first, such as ../.vscode/mcp.json

defaults:                       # any key of a client; the client's own value wins
  timeout: 30s

clients:
  reports:                      # a program that di-mcp starts
    command: python
    args: [-m, reports.server]
    env:                        # the child gets a short base environment, and these
      REPORTS_TOKEN: ${REPORTS_TOKEN:-example}
    env_file: reports.env       # read when the child starts; env wins over it
    per: conversation_id        # a process for each value of this context key
    idle_timeout: 10m           # closed after this long without a call
    stateful: true              # tell a caller whose process was lost
    lazy: true                  # list its tools from the lock file, and start it at the first call
    cwd: ..                     # relative paths start from this file's folder
    transport: stdio            # stdio, http or sse; follows from command or url
    protocol: auto              # or a revision, such as 2025-11-25
    enabled: true               # off: no process, no request, no variable needed
    required: true              # raise its failure instead of logging it
    timeout: 2m                 # for one request
    startup_timeout: 90s
    elicitation: handler        # pause: raise InputRequiredError, and go on later
    elicitation_timeout: 10m    # for a person's answer, which then does not count against timeout
    max_concurrency: 8          # further calls wait
    max_message_size: 64MiB     # larger messages fail
    log_level: warning          # the lowest level that the server sends
    telemetry:
      enabled: true
      record_content: false     # arguments and results in spans

  files:                        # a well-known server: filesystem or git
    preset: filesystem
    path: ./data
    tools:
      read_only: true           # only tools annotated as read-only

  github:                       # a remote server
    url: https://mcp.example.com/mcp
    headers:
      X-Tenant: ${context:tenant_id}   # filled for each call
    max_callers: 256            # sessions kept open for different header values
    auth:                       # exactly one kind; the others are shown below
      bearer: ${GITHUB_TOKEN:-example}
    tls:
      ca_bundle: certs/ca.pem
      cert: certs/client.pem
      key: certs/client.key
      key_password: ${file:certs/password:-example}
      verify: true
    proxy: http://proxy.example.com:3128
    trust_env: true             # obey HTTP_PROXY, HTTPS_PROXY and NO_PROXY
    change_stream: true         # false: no standing stream for the changes
    tools:
      include: ["get_*", "search_*"]   # globs on the server's own names
      exclude: [get_secret]     # exclusion wins
      prefix: gh                # gh_get_issue; "" for no prefix
      rename: {search_issues: find_tickets}
      cache_ttl: 5m             # 0 turns the cache off
      validate: true            # check arguments and results against their schemas
      retry: ["get_*"]          # safe to send again
      approval: [search_code]   # a person has to say yes
      structured_content: auto  # or text, or data: what a model gets
      unpinned: [get_me]        # the lock does not check these
      resources: true           # adds gh_list_resources and gh_read_resource
      overrides:
        search_issues:
          description: Find this customer's tickets.
          read_only: true
          timeout: 2m
          arguments:
            owner: {value: "${context:tenant_id}"}   # hidden from the model
            per_page: {default: 10, description: How many tickets to return}
    meta:
      forward: [tenant_id]      # context keys copied into _meta
      static: {source: support-desk}

  legacy:
    url: http://legacy.example.com/sse
    transport: sse
    allow_insecure_http: true   # credentials over plain http
    auth:
      basic: {username: app, password: "${LEGACY_PASSWORD:-example}"}

  cluster:
    url: https://cluster.example.com/mcp
    auth:
      token_file: /var/run/secrets/tokens/mcp

  vault:
    url: https://vault.example.com/mcp
    auth:
      provider: myapp.tokens:current   # returns a token, or is an httpx.Auth

  wiki:
    url: https://wiki.example.com/mcp
    auth:
      oauth:                    # `auth: oauth` takes the defaults
        grant: authorization_code
        issuer: https://login.example.com
        client_id: support-desk
        client_secret: ${WIKI_SECRET:-example}
        scopes: [pages.read]
        per: user_id            # each user has a login
        shared_across: [tenant_id]   # where no two tenants have the same user id
        redirect_uri: http://127.0.0.1:8765/callback
        token_store_file: ./state/tokens.json

  boards:
    url: https://boards.example.com/mcp
    auth:
      oauth:
        issuer: https://login.example.com
        client_metadata_url: https://support.example.com/oauth-client.json
        private_key: ${BOARDS_KEY:-example}
        authorize: myapp.logins:ask      # stands in for the browser
        token_store: myapp.logins:store  # a TokenStore

  archive:
    url: https://archive.example.com/mcp
    auth:
      oauth:                    # for a server with no metadata
        authorization_endpoint: https://login.example.com/authorize
        token_endpoint: https://login.example.com/token
        client_id: support-desk
        resource: false         # or another value for that parameter
        login_parameters: {access_type: offline}
        token_parameters: {audience: "api://archive"}

  billing:
    url: https://billing.example.com/mcp
    auth:
      oauth:
        grant: client_credentials
        issuer: https://login.example.com   # the credentials go nowhere else
        client_id: support-desk
        private_key_file: ./keys/billing.pem
        key_id: key-1
        signing_algorithm: PS256
        dpop: true

  metrics:
    url: https://metrics.example.com/mcp
    auth:
      oauth:
        grant: jwt_bearer
        issuer: https://login.example.com
        assertion_file: /var/run/secrets/tokens/metrics

  chat:
    url: https://chat.example.com/mcp
    auth:
      oauth:
        grant: token_exchange
        issuer: https://login.chat.example.com
        client_id: support-desk
        client_assertion_file: /var/run/secrets/tokens/chat
        assertion: ${ID_TOKEN:-example}
        identity_provider:
          token_endpoint: https://sso.example.com/token
          client_id: support-desk
          client_secret: ${SSO_SECRET:-example}

toolsets:
  support:
    clients: [github, local]    # local stands for local_tools
    include: ["*"]
    exclude: [search_code]
    read_only: false
    search:                     # offer search_tools and call_tool; `true` takes the defaults
      limit: 5
      always: [gh_get_me]

client_info:                    # what servers are told about this application
  name: support-desk
  version: "1.0"
  title: Support desk

lock:
  mode: "off"                   # off, warn or enforce
  path: mcp.lock

tenants:                        # the servers that tenant_clients gives
  key: tenant_id                # the context key of the tenant
  cache_ttl: 1m                 # how long an answer is kept
  defaults: {timeout: 20s}      # the top-level defaults never apply
  oauth:
    per: user_id
    shared_across: [conversation_id]
    redirect_uri: https://support.example.com/mcp/callback
    token_store: myapp.logins:store
  http_client_factory: myapp.http:build_tenants_client
  allow: [10.2.0.0/16]          # may be reached although not public
  max_clients: 50               # for one tenant
  max_memory: 64MiB             # for one tenant, in each worker
  max_connections: 500          # for all together

token_keys: ["${TOKEN_KEY:-an example that is long enough to be a key}"]   # the first writes, any reads
shutdown_grace: 10s             # how long a shutdown lets calls finish
watch: false                    # reload when a file changes
redis_url: ${REDIS_URL:-redis://localhost:6379/0}
results:
  max_characters: 100000        # the most that a model gets of one result
  keep: 1h                      # lets the model read the rest

# Your own code, as package.module:attribute.
tenant_clients: myapp.servers:of_tenant
caller_filter: myapp.policies:may_see
approval_policy: myapp.policies:needs_approval
embedder: myapp.search:embed
tool_filter: myapp.policies:is_allowed
name_prefix_generator: default  # default, none or your own
meta_converter: allow_list      # allow_list, all, none or your own
http_client_factory: myapp.http:build_client
handlers: myapp.handlers:handlers
interceptors: [myapp.policies:audit]
local_tools: [myapp.tools:today]
