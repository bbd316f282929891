lib_sources += files('control.c', 'message.c', 'record.c', 'shape.c', 'spec.c', 'link_info.c')
