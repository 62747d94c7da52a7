"""A certificate for 127.0.0.1, because AWS's bidirectional client speaks HTTP/2 only over TLS."""

import ssl
from pathlib import Path

import trustme


def write_certificates(folder: Path) -> tuple[Path, Path]:
    """Returns the server's key with its chain, and the file for SSL_CERT_FILE. The authority's key is never saved."""
    authority = trustme.CA()
    server, trusted = folder / "server.pem", folder / "trusted.pem"
    authority.issue_cert("127.0.0.1", "localhost").private_key_and_cert_chain_pem.write_to_path(str(server))
    # SSL_CERT_FILE replaces a program's trust store, so the usual authorities go in as well.
    usual = ssl.get_default_verify_paths().cafile
    trusted.write_bytes(authority.cert_pem.bytes() + (Path(usual).read_bytes() if usual else b""))
    return server, trusted
