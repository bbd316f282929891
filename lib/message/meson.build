lib_sources += files('calls.c', 'contents.c', 'incoming.c', 'messenger.c', 'outgoing.c', 'relay.c')
