"""The certificate that lets `run` read a command's requests to model hosts, and who trusts it.

The authority is made for one run and may vouch only for those hosts. It signs one certificate, and
then its key is gone.
"""

import ipaddress
import secrets
import ssl
from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from tempfile import TemporaryDirectory

import certifi
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

_PEM = serialization.Encoding.PEM
_LIFETIME = timedelta(days=365)
_SIGNS_CERTIFICATES = x509.KeyUsage(False, False, False, False, False, True, False, False, False)
_ADDS_TO_ROOTS = "NODE_EXTRA_CA_CERTS"
_ALWAYS_SET = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", _ADDS_TO_ROOTS)
_OUTRANK_THOSE = ("AWS_CA_BUNDLE", "CODEX_CA_CERTIFICATE", "DENO_CERT", "HTTPLIB2_CA_CERTS")


def issue(hosts: Iterable[str]) -> tuple[bytes, ssl.SSLContext]:
    """The authority's certificate as PEM, and a server's context for these hosts."""
    authority_key, key = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))
    issuer, now = _name(f"warmfront run {secrets.token_hex(4)}"), datetime.now(UTC)
    names = [_general_name(host) for host in sorted(set(hosts))]

    def begun(subject: x509.Name, owner: ec.EllipticCurvePrivateKey) -> x509.CertificateBuilder:
        serial, start = x509.random_serial_number(), now - timedelta(days=1)
        signer = x509.AuthorityKeyIdentifier.from_issuer_public_key(authority_key.public_key())
        return (
            x509.CertificateBuilder(
                issuer, subject, owner.public_key(), serial, start, now + _LIFETIME
            )
            .add_extension(x509.SubjectKeyIdentifier.from_public_key(owner.public_key()), False)
            .add_extension(signer, False)
        )

    authority = (
        begun(issuer, authority_key)
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), True)
        .add_extension(_SIGNS_CERTIFICATES, True)
        .add_extension(_limited_to(names), True)
        .sign(authority_key, hashes.SHA256())
    )
    leaf = (
        begun(_name("warmfront run"), key)
        .add_extension(x509.SubjectAlternativeName(names), False)
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), False)
        .sign(authority_key, hashes.SHA256())
    )
    return authority.public_bytes(_PEM), _server_context(leaf, key)


def trusting(authority: bytes, environment: Mapping[str, str], folder: Path) -> dict[str, str]:
    """The variables that make a command trust the authority, and all that it trusted before.

    Most of them replace the system's roots, so their files hold those too.
    """
    given = _bundles(environment)
    if "CURL_CA_BUNDLE" in given:
        # That is what `requests` falls back on.
        given.setdefault("REQUESTS_CA_BUNDLE", given["CURL_CA_BUNDLE"])
    given.setdefault(_ADDS_TO_ROOTS, b"")
    roots = b"" if given.keys() >= set(_ALWAYS_SET) else _usual_roots(environment)
    variables = {}
    for name in {*_ALWAYS_SET, *given}:
        file = folder / f"{name.lower()}.pem"
        file.write_bytes(given.get(name, roots) + b"\n" + authority)
        variables[name] = str(file)
    return variables


def client_context(environment: Mapping[str, str]) -> ssl.SSLContext:
    """Trusts the hosts that the command would have trusted, whichever variable it reads."""
    context = ssl.create_default_context()
    files = {environment[name] for name in _bundles(environment)}
    for file in files if "SSL_CERT_FILE" in environment else (*files, certifi.where()):
        with suppress(ssl.SSLError):
            context.load_verify_locations(file)
    return context


def _bundles(environment: Mapping[str, str]) -> dict[str, bytes]:
    """What the variables name that are set. A client ignores or refuses the unreadable ones."""
    bundles = {}
    for name in (*_ALWAYS_SET, *_OUTRANK_THOSE):
        with suppress(KeyError, OSError):
            bundles[name] = Path(environment[name]).read_bytes()
    return bundles


def _usual_roots(environment: Mapping[str, str]) -> bytes:
    loaded = ssl.create_default_context().get_ca_certs(binary_form=True)
    roots = [ssl.DER_cert_to_PEM_cert(each).encode() for each in loaded]
    if folder := environment.get("SSL_CERT_DIR"):
        # Python's clients read this folder only while no file is named.
        files = (file for file in Path(folder).glob("*.[0-9]") if file.is_file())
        roots += [file.read_bytes() for file in files]
    return b"\n".join([*dict.fromkeys(roots), Path(certifi.where()).read_bytes()])


def _server_context(leaf: x509.Certificate, key: ec.EllipticCurvePrivateKey) -> ssl.SSLContext:
    """`ssl` reads keys only from files, so this one passes through a file, encrypted."""
    password = secrets.token_hex(32).encode()
    encryption = serialization.BestAvailableEncryption(password)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    with TemporaryDirectory() as folder:
        file = Path(folder, "server.pem")
        encrypted = key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, encryption)
        file.write_bytes(leaf.public_bytes(_PEM) + encrypted)
        context.load_cert_chain(file, password=password)
    # HTTP/2 is listed only to recognise the clients that speak nothing else.
    context.set_alpn_protocols(["http/1.1", "h2"])
    # On loopback a session ticket comes just as the client sends its request. That can hang a
    # Python client that reads on one thread and writes on another, as `websockets` does.
    context.num_tickets = 0
    return context


def _limited_to(names: list[x509.GeneralName]) -> x509.NameConstraints:
    """A kind of name that has no entry would be free, so each kind gets one."""
    hosts: list[x509.GeneralName] = [name for name in names if isinstance(name, x509.DNSName)]
    addresses = [str(name.value) for name in names if isinstance(name, x509.IPAddress)]
    networks = [x509.IPAddress(ipaddress.ip_network(each)) for each in addresses or ["0.0.0.0"]]
    return x509.NameConstraints([*(hosts or [x509.DNSName("invalid")]), *networks], None)


def _general_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)


def _name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.ORGANIZATION_NAME, text)])
