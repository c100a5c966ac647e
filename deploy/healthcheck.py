"""The image's health check: exit with 0 if the server in this container is ready."""

import http.client
import os
import ssl
import sys

setting = os.environ.get("FUSELINE_PORT", "")
port = int(setting) if setting.isdigit() else 8000
connection = http.client.HTTPConnection("127.0.0.1", port, timeout=5)
if os.environ.get("FUSELINE_TLS_CERT"):
    context = ssl.create_default_context()  # The certificate names the public host, not the loopback address.
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    connection = http.client.HTTPSConnection("127.0.0.1", port, timeout=5, context=context)
try:
    connection.request("GET", "/v2/health/ready")
    sys.exit(connection.getresponse().status != 200)
except OSError as error:
    sys.exit(str(error))
