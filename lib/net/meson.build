lib_sources += files('address.c', 'auth.c', 'channel.c', 'gate.c', 'socket.c')
