"""Certificates for the tests of TLS."""

import contextlib
import datetime
import ipaddress

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from eagerly_server.launch import LocalProcess, ManagedCluster


def issue(folder, name, signer=None):
    """Writes NAME.pem and NAME.key: a CA, or with `signer` a certificate for loopback."""
    key, subject = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string(f"CN={name}")
    issuer, issuer_key = signer or (subject, key)
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(1)
    names = [x509.IPAddress(ipaddress.ip_address("127.0.0.1")), x509.DNSName("cluster.test")]
    certificate = (
        x509.CertificateBuilder(issuer, subject, key.public_key(), x509.random_serial_number(), now - day, now + day)
        .add_extension(x509.BasicConstraints(ca=signer is None, path_length=None), critical=True)
        .add_extension(x509.SubjectAlternativeName(names), critical=False)
        .sign(issuer_key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    (folder / f"{name}.pem").write_bytes(certificate.public_bytes(pem))
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    (folder / f"{name}.key").write_bytes(private)
    return subject, key


@contextlib.contextmanager
def secured_cluster(folder, workers, *flags):
    """Local workers with TLS. Inside the block, this process and its children trust them."""
    issue(folder, "member", issue(folder, "ca"))
    tls = [f"--tls-ca={folder / 'ca.pem'}", f"--tls-cert={folder / 'member.pem'}", f"--tls-key={folder / 'member.key'}"]
    arguments = ["--allow-code", *tls, *flags]
    with pytest.MonkeyPatch.context() as patch, ManagedCluster(LocalProcess, workers, "127.0.0.1:0", arguments) as made:
        patch.setenv("EAGERLY_TLS_CA", str(folder / "ca.pem"))
        made.folder, made.tls_flags = folder, tls
        yield made
