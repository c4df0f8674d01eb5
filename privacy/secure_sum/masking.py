"""A site's part in a secure sum: its card, its check of the others' cards, and its masks."""

import functools
import hmac
import json
from collections.abc import Mapping, Sequence
from fractions import Fraction

import numpy as np
import torch
from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from cryptography.hazmat.primitives.serialization import load_pem_private_key
from cryptography.x509.oid import ExtendedKeyUsageOID

from fedpareto.core.credentials import Credentials, fingerprint, has_expired, name_in
from fedpareto.core.errors import NotAgreed, listing, printable
from fedpareto.core.protocol.job import ClientJob
from fedpareto.core.protocol.messages import Card, Masked
from fedpareto.core.sums import Sums

from .blocks import ring_of, text_of
from .masks import Words

_PURPOSE = "fedpareto secure sum 2"
_ECDSA = ec.ECDSA(SHA256(), deterministic_signing=True)

Shares = Mapping[str, Mapping[str, Fraction]]


class Masker:
    """Without `credentials`, cards are unsigned. A `simulated` site sends its integers bare."""

    def __init__(
        self,
        *,
        name: str,
        run: str,
        job: ClientJob,
        secret: bytes,
        credentials: Credentials | None,
        simulated: bool,
    ) -> None:
        assert job.privacy is not None
        self._name = name
        self._run = run
        self._job = job
        self._settings = job.privacy
        self._credentials = credentials
        self._simulated = simulated
        self._key = X25519PrivateKey.from_private_bytes(hmac.digest(secret, b"key", "sha256"))
        self._shared_with = functools.cache(self._exchange)
        if credentials is None and self._settings.peers and not simulated:
            raise NotAgreed("privacy.peers pins the sites' keys, and this site has no credentials.")

    def card(self, blocks: Sums, request: str, answer: str) -> Card | None:
        """Vouch for an answer to the request with this digest, unless it is out of range."""
        if not all(ring_of(label).holds(block.values) for label, block in blocks.items()):
            return None
        sizes = {text_of(label): (b.weight, len(b.values)) for label, b in blocks.items()}
        key = self._key.public_key().public_bytes_raw().hex()
        card = Card(name=self._name, key=key, answer=answer, blocks=sizes)
        if self._credentials is None:
            return card
        signer = load_pem_private_key(self._credentials.key, None)
        assert isinstance(signer, ec.EllipticCurvePrivateKey)
        signature = signer.sign(self._statement(card, request), _ECDSA).hex()
        certificate = self._credentials.certificate.decode()
        return card.model_copy(update={"certificate": certificate, "signature": signature})

    def require_sound(self, cards: Sequence[Card], own: Card | None, request: str) -> None:
        """Raise unless the job implies a sum over these sites, and each has signed its card."""
        self._check_names([card.name for card in cards])
        statements = [self._statement(card, request) for card in cards]
        if own is None or self._statement(own, request) not in statements:
            raise NotAgreed("The server's list of the sites in this sum has this site wrong.")
        if self._job.shares_noise and any(card.blocks != own.blocks for card in cards):
            raise NotAgreed("A site in this sum does not add its noise to all of it.")
        for card, statement in zip(cards, statements, strict=True):
            self._check_signature(card, statement)

    def mask(self, blocks: Sums, cards: Sequence[Card], shares: Shares, context: str) -> Masked:
        """Each block ends in a zero, by which the server can tell that the masks have cancelled."""
        keys = {card.name: card.key for card in cards}
        parts: list[Words] = []
        for label, block in blocks.items():
            text = text_of(label)
            if text not in shares:
                continue
            ring = ring_of(label)
            encoded = ring.encode(block.values, shares[text][self._name])
            words = np.concatenate([encoded, np.zeros(ring.width, np.uint64)])
            others = [] if self._simulated else [n for n in shares[text] if n != self._name]
            ring.mask(words, [self._pair(n, keys[n], context, text) for n in others])
            parts.append(words)
        joined = np.concatenate(parts) if parts else np.zeros(0, np.uint64)
        return Masked(words=torch.from_numpy(joined.view(np.int64)))

    def _pair(self, other: str, key: str, context: str, label: str) -> tuple[bytes, int]:
        """Return the key of a mask, and its sign: the name that sorts first adds it."""
        info = json.dumps([_PURPOSE, context, label, *sorted([self._name, other])]).encode()
        derived = HKDF(SHA256(), 32, None, info).derive(self._shared_with(key))
        return derived, 1 if self._name < other else -1

    def _exchange(self, key: str) -> bytes:
        return self._key.exchange(X25519PublicKey.from_public_bytes(bytes.fromhex(key)))

    def _statement(self, card: Card, request: str) -> bytes:
        unproven = card.model_dump(exclude={"certificate", "signature"})
        return json.dumps([_PURPOSE, self._run, request, unproven]).encode()

    def _check_names(self, names: list[str]) -> None:
        settings, count = self._settings, self._job.client_count
        if count is None:
            raise NotAgreed("A secure sum needs data.clients, so that a site knows who hides it.")
        known = self._job.client_names or settings.peers or names
        if names != sorted(set(names)) or len(names) > count or not set(names) <= set(known):
            raise NotAgreed(printable(f"The job implies no sum over {listing(names)}."))
        if len(names) < (least := max(settings.min_sites, count - settings.absent)):
            raise NotAgreed(f"The job implies sums over {least} sites, and this has {len(names)}.")

    def _check_signature(self, card: Card, statement: bytes) -> None:
        if self._credentials is None:
            return
        try:
            certificate = _issued(card.certificate, self._credentials.authority)
            key, pins = certificate.public_key(), self._settings.peers
            if name_in(certificate) != card.name or has_expired(certificate):
                raise ValueError("its certificate is another's, or has expired")
            if pins and pins.get(card.name) != fingerprint(key):
                raise ValueError("its key is not the one in privacy.peers")
            if not isinstance(key, ec.EllipticCurvePublicKey):
                raise ValueError("its key is of another kind")
            key.verify(bytes.fromhex(card.signature), statement, _ECDSA)
        except (ValueError, TypeError, IndexError, InvalidSignature) as error:
            why = (
                str(error) or "it is not signed by that site for this request, under our authority"
            )
            raise NotAgreed(printable(f"The card of {card.name} is refused: {why}.")) from error


@functools.lru_cache(maxsize=4096)
def _issued(pem: str, authority: bytes) -> x509.Certificate:
    certificate = x509.load_pem_x509_certificate(pem.encode())
    certificate.verify_directly_issued_by(x509.load_pem_x509_certificate(authority))
    usages = [e.value for e in certificate.extensions if isinstance(e.value, x509.ExtendedKeyUsage)]
    if not any(ExtendedKeyUsageOID.CLIENT_AUTH in usage for usage in usages):
        raise ValueError("its certificate is no client's")
    return certificate
