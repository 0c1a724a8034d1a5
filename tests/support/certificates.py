"""Certificates that are made for one test."""

import trustme
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization


class Pki:
    """A certificate authority, and the files of one certificate that it has signed."""

    def __init__(self, folder, name="127.0.0.1", *other_names):
        folder.mkdir(exist_ok=True)
        self.authority = trustme.CA()
        leaf = self.authority.issue_cert(name, *other_names)
        self.ca, self.cert, self.key = (folder / f"{part}.pem" for part in ("ca", "cert", "key"))
        self.authority.cert_pem.write_to_path(self.ca)
        leaf.cert_chain_pems[0].write_to_path(self.cert)
        leaf.private_key_pem.write_to_path(self.key)


def client_pem(authority, subject, *alternative_names):
    """Return a new key and its chain, with names of any kind. trustme issues no URI."""
    usual = authority.issue_cert("client.test")
    key, (leaf, *intermediates) = usual.private_key_pem, usual.cert_chain_pems
    model = x509.load_pem_x509_certificate(leaf.bytes())
    builder = x509.CertificateBuilder(
        model.issuer,
        x509.Name.from_rfc4514_string(subject),
        model.public_key(),
        model.serial_number,
        model.not_valid_before_utc,
        model.not_valid_after_utc,
    )
    if alternative_names:
        builder = builder.add_extension(x509.SubjectAlternativeName(alternative_names), not subject)
    signer = serialization.load_pem_private_key(authority.private_key_pem.bytes(), None)
    signed = builder.sign(signer, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)
    return b"".join((key.bytes(), signed, *(each.bytes() for each in intermediates)))
