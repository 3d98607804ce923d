// npm's oidc-provider on a loopback port, which it prints. Its argument is the JWK of the client "service".
import http from "node:http";
import Provider, { errors } from "oidc-provider";

const EXCHANGE = "urn:ietf:params:oauth:grant-type:token-exchange";
const server = http.createServer();
await new Promise((listening) => server.listen(0, "127.0.0.1", listening));
const issuer = `http://127.0.0.1:${server.address().port}`;

const noBrowser = { redirect_uris: [], response_types: [] };
const resourceServer = (resource) => ({ scope: "read", audience: resource, accessTokenFormat: "opaque" });
const provider = new Provider(issuer, {
  clients: [
    { client_id: "mcp-server", client_secret: "introspects", grant_types: [], ...noBrowser },
    {
      client_id: "service",
      token_endpoint_auth_method: "private_key_jwt",
      jwks: { keys: [JSON.parse(process.argv[2])] },
      grant_types: ["client_credentials", EXCHANGE],
      ...noBrowser,
    },
  ],
  scopes: ["openid", "offline_access", "read"],
  cookies: { keys: ["for tests"] },
  rotateRefreshToken: true,
  features: {
    clientCredentials: { enabled: true },
    introspection: { enabled: true, allowedPolicy: () => true },
    registration: { enabled: true },
    resourceIndicators: { enabled: true, getResourceServerInfo: (ctx, resource) => resourceServer(resource) },
    revocation: { enabled: true },
  },
});

// oidc-provider authenticates the client and keeps the tokens. The exchange itself is left to its users.
async function exchange(ctx) {
  const { client, params } = ctx.oidc;
  if (params.subject_token_type !== "urn:ietf:params:oauth:token-type:access_token") {
    throw new errors.InvalidRequest("unsupported subject_token_type");
  }
  const subject = await provider.AccessToken.find(params.subject_token);
  if (!subject) throw new errors.InvalidRequest("the subject token is invalid");
  const token = new provider.AccessToken({
    accountId: subject.accountId,
    client,
    scope: params.scope,
    resourceServer: new provider.ResourceServer(params.resource, resourceServer(params.resource)),
  });
  ctx.body = { access_token: await token.save(), token_type: "Bearer", expires_in: token.expiration };
}
provider.registerGrantType(EXCHANGE, exchange, ["subject_token", "subject_token_type", "resource", "scope"]);

const grants = [];
provider.on("grant.success", (ctx) => grants.push(ctx.oidc.params.grant_type));
provider.on("grant.error", (ctx, error) => grants.push(error.error));
const serve = provider.callback();
server.on("request", (request, response) =>
  request.url === "/grants" ? response.end(JSON.stringify(grants.splice(0))) : serve(request, response),
);
console.log(`issuer ${issuer}`);
