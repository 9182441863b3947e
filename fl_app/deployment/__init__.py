"""Kits, certificates, and the processes of the server and the sites."""
