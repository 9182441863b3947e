name: client
