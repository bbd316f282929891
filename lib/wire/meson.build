lib_sources += files('collective.c', 'control.c', 'message.c', 'object.c', 'port.c', 'record.c', 'shape.c', 'spec.c', 'stripes.c', 'link_info.c')
