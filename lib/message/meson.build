lib_sources += files('calls.c', 'contents.c', 'incoming.c', 'mail.c', 'outgoing.c', 'relay.c')
