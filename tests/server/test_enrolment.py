import base64
import hashlib
import json
import re
import shutil
import stat
from pathlib import Path

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from cryptography.hazmat.primitives.serialization import Encoding
from hypothesis import given
from hypothesis import strategies as st

from fedpareto.core.credentials import Credentials, name_in
from fedpareto.core.errors import UserError
from fedpareto.server.credentials.authority import new_key
from fedpareto.server.credentials.enrolment import SigningRequest, enrol
from fedpareto.server.credentials.provision import provision
from tests.deployment import Deployment

KEYS, SITE = Path("keys"), Path("site")
# RFC 5480: what precedes the point in the SubjectPublicKeyInfo of a P-256 key.
P256 = bytes.fromhex("3059301306072a8648ce3d020106082a8648ce3d030107034200")


def sign(request, **options):
    return provision(KEYS, ["127.0.0.1"], [], sign=[request], **options)


def hand_over(site=SITE):
    shutil.copytree(KEYS / "clients/north", site, dirs_exist_ok=True)
    return Credentials.read(site, "client").parsed


def files(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def holders_of_keys():
    return {file.parent.name for file, content in files(KEYS).items() if b"PRIVATE" in content}


def foreign_request(key=None, names=("north",), extensions=()):
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name) for name in names])
    builder = x509.CertificateSigningRequestBuilder(subject)
    for extension in extensions:
        builder = builder.add_extension(extension, critical=True)
    return builder.sign(key or new_key(), hashes.SHA256()).public_bytes(Encoding.DER)


def read(der):
    label = b"CERTIFICATE REQUEST-----\n"
    Path("r.pem").write_bytes(
        b"-----BEGIN %b%b-----END %b" % (label, base64.encodebytes(der), label)
    )
    return SigningRequest.read(Path("r.pem"))


@pytest.mark.slow
def test_both_sides_print_the_fingerprint_and_only_the_site_holds_the_key(cli):
    at_site = cli("enrol", "--name", "north", "--out", SITE)
    signed = cli("provision", "--host", "localhost", "--sign", SITE / "request.pem", "--out", KEYS)
    certificate = hand_over()
    point = certificate.public_key().public_numbers()
    digest = hashlib.sha256(P256 + b"\4" + point.x.to_bytes(32) + point.y.to_bytes(32))
    assert re.findall(r"sha256:(\w+)", at_site + signed) == [digest.hexdigest()] * 2
    assert name_in(certificate) == "north" and holders_of_keys() == {"authority", "server"}
    assert stat.S_IMODE((SITE / "key.pem").stat().st_mode) == 0o600


@pytest.mark.slow
def test_an_enrolled_site_trains_after_renewal_and_is_refused_after_removal(processes):
    deployment = Deployment(processes, names=["north"], tls=True, rounds=1)
    shutil.rmtree(KEYS)
    sign(enrol("north", SITE))
    hand_over()
    shutil.copytree(SITE, "before")
    provision(KEYS, [], [], renew=True)
    hand_over()
    server = deployment.server()
    deployment.client("north", security=["--credentials", SITE]).finish()
    server.finish()
    provision(KEYS, [], [], remove=["north"])
    deployment.server(out="next-run")
    for folder in (SITE, "before"):
        client = deployment.client("north", state="second", security=["--credentials", folder])
        assert "north has been removed" in client.finish(2)


@pytest.mark.parametrize("how", ["everybody", "by name", "by request", "lost folder"])
def test_a_new_certificate_is_for_the_sites_own_key(how):
    sign(request := enrol("north", SITE))
    first = hand_over()
    assert sign(request) == provision(KEYS, [], ["north"]) == []
    if how == "lost folder":
        shutil.rmtree(KEYS / "clients")
    names, requests = ["north"] * (how in ("by name", "lost folder")), [request]
    provision(KEYS, [], names, sign=requests * (how == "by request"), renew=how != "lost folder")
    second = hand_over()
    assert second.serial_number != first.serial_number and second.public_key() == request.key
    assert holders_of_keys() == {"authority", "server"}
    provision(KEYS, [], [], remove=["north"])
    revoked, _ = Credentials.read(KEYS / "server", "server").revoked()
    assert revoked == {str(first.serial_number), str(second.serial_number)}


def test_a_name_keeps_its_key_until_it_is_removed_and_a_key_serves_once():
    sign(old := enrol("north", SITE))
    new, before = enrol("north", Path("new")), files(KEYS)
    with pytest.raises(UserError, match="already a client, with another key"):
        sign(new)
    with pytest.raises(UserError, match="already been certified for north"):
        sign(SigningRequest("south", old.key))
    with pytest.raises(UserError, match="already been certified for north"):
        sign(old, remove=["north"])
    with pytest.raises(UserError, match="makes its own key"):
        provision(KEYS, [], ["north"], remove=["north"])
    assert files(KEYS) == before
    sign(new, remove=["north"])
    assert hand_over(Path("new")).public_key() == new.key


def test_a_client_of_a_ledger_without_enrolments_moves_to_its_own_key():
    provision(KEYS, ["localhost"], ["north", "south"])
    file = KEYS / "authority/credentials.json"
    ledger = json.loads(file.read_text())
    released = ("format", "role", "hosts", "clients", "revoked")
    file.write_text(json.dumps({key: ledger[key] for key in released} | {"format": 1}))
    request = enrol("north", SITE)
    with pytest.raises(UserError, match="with another key"):
        sign(request)
    with pytest.raises(UserError, match="could overwrite the site's key"):
        sign(request, remove=["north"])
    (KEYS / "clients/north/key.pem").unlink()
    sign(request, remove=["north"])
    provision(KEYS, [], [], renew=True)
    assert hand_over().public_key() == request.key
    assert holders_of_keys() == {"authority", "server", "south"}


def test_enrol_never_overwrites_a_key():
    first = enrol("north", SITE)
    sign(first)
    hand_over()
    assert enrol("north", SITE) == first
    Path("odd").mkdir()
    Path("odd/key.pem").write_text("something else")
    before = files(Path())
    for name, folder, words in [
        ("south", SITE, "holds the key of north"),
        ("north", KEYS / "server", "already holds credentials"),
        ("north", Path("odd"), "is no key"),
        ("\x1b", Path("new"), "printable"),
    ]:
        with pytest.raises(UserError, match=words):
            enrol(name, folder)
    assert files(Path()) == before


def test_half_of_the_credentials_says_where_the_other_half_is():
    sign(enrol("north", SITE))
    for folder, words in [(SITE, "provision --sign"), (KEYS / "clients/north", "that enrol wrote")]:
        with pytest.raises(UserError, match=words):
            Credentials.read(folder, "client")


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: foreign_request()[:-20], "damaged"),
        (lambda: foreign_request().replace(b"north", b"south"), "signature is wrong"),
        (lambda: foreign_request(rsa.generate_private_key(65537, 2048)), "P-256"),
        (lambda: foreign_request(ec.generate_private_key(ec.SECP384R1())), "P-256"),
        (lambda: foreign_request(names=[]), "one common name"),
        (lambda: foreign_request(names=["north", "south"]), "one common name"),
        (lambda: foreign_request(names=["\x1b[2J"]), "printable"),
    ],
)
def test_an_unsound_request_is_refused(make, words):
    with pytest.raises(UserError, match=words):
        read(make())


@given(st.integers(0, 200), st.integers(1, 255))
def test_a_request_with_any_byte_changed_is_refused_or_says_the_same(place, mask):
    der = bytearray(foreign_request(key := new_key()))
    der[place] ^= mask
    try:
        request = read(der)
    except UserError as error:
        assert "r.pem" in str(error)
    else:
        assert request == SigningRequest("north", key.public_key())


def test_a_request_gets_no_more_than_a_clients_certificate():
    server = x509.SubjectAlternativeName([x509.DNSName("localhost")])
    sign(read(foreign_request(extensions=[x509.BasicConstraints(True, None), server])))
    pem = (KEYS / "clients/north/cert.pem").read_bytes()
    granted = {type(e.value): e.value for e in x509.load_pem_x509_certificate(pem).extensions}
    assert not granted[x509.BasicConstraints].ca and x509.SubjectAlternativeName not in granted
    assert list(granted[x509.ExtendedKeyUsage]) == [x509.ExtendedKeyUsageOID.CLIENT_AUTH]
