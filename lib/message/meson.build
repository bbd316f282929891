lib_sources += files('incoming.c', 'mail.c', 'outgoing.c', 'relay.c')
