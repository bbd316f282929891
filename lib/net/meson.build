lib_sources += files('address.c', 'auth.c', 'channel.c', 'acceptor.c', 'ethtool.c', 'socket.c')
