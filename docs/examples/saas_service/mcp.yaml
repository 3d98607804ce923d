clients:
  workspace:                        # a process for each conversation
    command: di-mcp
    args: [demo-server]
    per: [user_id, conversation_id]
    stateful: true
    idle_timeout: 10m
tenants:                            # the customers' own servers, at which each user connects an account
  defaults: {elicitation: pause}
  oauth:
    per: user_id
    redirect_uri: ${PUBLIC_URL:-http://localhost:8000}/callback
token_keys: ["${TOKEN_KEY}"]
