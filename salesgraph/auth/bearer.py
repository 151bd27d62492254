"""Parses an Authorization header into a credential, which `authenticate` checks in the database."""

from salesgraph.auth.authentication import INVALID_TOKEN_MESSAGE, Credential
from salesgraph.auth.oidc import InvalidIdTokenError, IssuerUnavailableError, OidcVerifier
from salesgraph.errors import UnauthenticatedError, UnavailableError
from salesgraph.settings import Settings
from salesgraph.storage.access import tokens

# Caps the `exp` claim, which an issuer can set to any value.
_MAX_EXPIRY_US = 2**60
MAX_CACHED_CREDENTIALS = 4096
# A longer Authorization header with an API token is padded, and is not cached.
_MAX_CACHED_HEADER_LENGTH = 160


class CredentialParser:
    """Parses API tokens, and also ID tokens if an OIDC issuer is configured."""

    def __init__(self, settings: Settings) -> None:
        # The parsed API tokens, by header. They are not authenticated, so they never expire.
        self._credentials: dict[str, Credential] = {}
        self._oidc_org = settings.oidc_org
        self._oidc_verifier: OidcVerifier | None = None
        if settings.oidc_issuer and settings.oidc_audience:
            self._oidc_verifier = OidcVerifier(
                settings.oidc_issuer,
                settings.oidc_audience,
                trust_emails=settings.oidc_trust_emails,
                trusted_clients=settings.oidc_trusted_clients,
            )

    async def parse_header(self, authorization: str) -> Credential:
        """Return the credential in the `authorization` header. An ID token is also verified."""
        credential = self._credentials.get(authorization)
        if credential is not None:
            return credential
        scheme, _, token = authorization.partition(" ")
        if scheme.lower() != "bearer":
            raise UnauthenticatedError(
                "Send a token, as `Authorization: Bearer <token>`. "
                "On a WebSocket it goes in `connection_init`."
            )
        token = token.strip()
        org = tokens.parse_org_slug(token)
        if org:
            credential = Credential(org, token)
            if len(authorization) <= _MAX_CACHED_HEADER_LENGTH:
                if len(self._credentials) >= MAX_CACHED_CREDENTIALS:
                    self._credentials.clear()
                self._credentials[authorization] = credential
            return credential
        if self._oidc_verifier is None or self._oidc_org is None:
            raise UnauthenticatedError(INVALID_TOKEN_MESSAGE)
        try:
            identity = await self._oidc_verifier.verify_token(token)
        except InvalidIdTokenError as token_error:
            raise UnauthenticatedError(str(token_error)) from None
        except IssuerUnavailableError as error:
            raise UnavailableError(
                "The sign-on issuer's keys could not be fetched. Try again."
            ) from error
        expires_at = int(min(identity.expires_at * 1e6, _MAX_EXPIRY_US))
        return Credential(self._oidc_org, email=identity.email, expires_at=expires_at)
