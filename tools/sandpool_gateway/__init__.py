"""Plays the internet to one guest, and records what the guest asks of it. docs/gateway.md describes the result.

`start` leaves two daemons running. `capture` writes down every frame, and counts the connections that frames begin.
`services` answers DNS, HTTP and TLS, and counts the connections that it understood. `stop` ends both, and lists as
other connections those that the first saw and the second did not understand. All that comes from the guest is hostile.
"""
