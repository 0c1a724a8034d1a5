"""Certificates that are made for one test."""

import trustme


class Pki:
    """A certificate authority, and the files of one certificate that it has signed."""

    def __init__(self, folder, name="127.0.0.1"):
        folder.mkdir(exist_ok=True)
        authority = trustme.CA()
        leaf = authority.issue_cert(name)
        self.ca, self.cert, self.key = (folder / f"{part}.pem" for part in ("ca", "cert", "key"))
        authority.cert_pem.write_to_path(self.ca)
        leaf.cert_chain_pems[0].write_to_path(self.cert)
        leaf.private_key_pem.write_to_path(self.key)
