/* Finds an array's memory and element type: by the buffer protocol, DLPack or kvlane/_device.py. */
#include "core.h"

/* DLPack's binary interface, version 1. */
struct dl_tensor {
	void *data;
	int32_t device_type, device_id, ndim;
	uint8_t code, bits;
	uint16_t lanes;
	const int64_t *shape, *strides; /* in elements; no strides means C order */
	uint64_t byte_offset;
};

struct dl_versioned_tensor {
	uint32_t major, minor;
	void *manager, *deleter;
	uint64_t flags;
	struct dl_tensor tensor;
};

enum { DL_READ_ONLY = 1, DL_IS_COPIED = 2 };
enum { DL_UNSAID, DL_CPU, DL_CUDA, DL_CUDA_HOST, DL_ROCM_HOST = 11, DL_CUDA_MANAGED = 13 };
enum { LEGACY_STREAM = 1 };
enum { DL_INT, DL_UINT, DL_FLOAT, DL_OPAQUE, DL_BFLOAT, DL_COMPLEX, DL_BOOL };

static const struct element {
	uint32_t dtype;
	unsigned code, bytes;
} elements[] = {
	{KVL_F32, DL_FLOAT, 4},
	{KVL_F64, DL_FLOAT, 8},
	{KVL_F16, DL_FLOAT, 2},
	{KVL_BF16, DL_BFLOAT, 2},
	{KVL_I32, DL_INT, 4},
	{KVL_I64, DL_INT, 8},
	{KVL_I8, DL_INT, 1},
	{KVL_U8, DL_UINT, 1},
	{KVL_BF16, DL_UINT, 2}, /* how NumPy holds it */
	{0, 0, 0},
};

size_t dtype_bytes(uint32_t dtype)
{
	const struct element *element = elements;

	while (element->dtype && element->dtype != dtype)
		element++;
	return element->bytes;
}

int complain(const struct subject *subject, const char *format, ...)
{
	va_list arguments;

	va_start(arguments, format);

	PyObject *fault = PyUnicode_FromFormatV(format, arguments);

	va_end(arguments);
	if (fault && subject->op)
		fail(-EINVAL, "%s of %s \"%U\": %s %U", subject->op,
		     subject->of_object ? "object" : "key", subject->key, subject->argument, fault);
	else if (fault)
		fail(-EINVAL, "%s %U", subject->argument, fault);
	Py_XDECREF(fault);
	return -1;
}

static const char *family_of(const struct view *view)
{
	static const char *const families[] = {"int",    "uint",    "float", NULL,
					       "bfloat", "complex", "bool"};

	return view->code <= DL_BOOL ? families[view->code] : NULL;
}

int view_check_dtype(const struct view *view, uint32_t dtype, const struct subject *subject)
{
	const char *family = family_of(view);

	for (const struct element *element = elements; element->dtype; element++)
		if (element->dtype == dtype && element->code == view->code &&
		    element->bytes * 8 == view->bits)
			return 0;
	if (family)
		return complain(subject, "has elements of %s%u, but the key has %s", family,
				view->bits, dtype_name(dtype));
	return complain(subject,
			"has elements of a type or byte order that kvlane lacks; the key has %s",
			dtype_name(dtype));
}

/* For ops that take any type of element. NumPy's objects and strings are elsewhere. */
int view_check_no_pointers(const struct view *view, PyObject *array, const struct subject *subject)
{
	if (view->code != DL_OPAQUE)
		return 0;

	PyObject *dtype = PyObject_GetAttrString(array, "dtype");
	PyObject *answer = dtype ? PyObject_GetAttrString(dtype, "hasobject") : NULL;
	const char *format = view->buffer.format;
	bool has_pointers = answer == Py_True || (format && !strcmp(format, "O"));

	Py_XDECREF(answer);
	Py_XDECREF(dtype);
	PyErr_Clear();
	return has_pointers ? complain(subject, "holds pointers to Python objects, not their bytes")
			    : 0;
}

static int check_layout(bool contiguous, bool refuses_writes, const struct subject *subject)
{
	if (!contiguous)
		return complain(subject,
				"is not contiguous in C order, and kvlane doesn't copy: use "
				"numpy.ascontiguousarray or Tensor.contiguous");
	return refuses_writes ? complain(subject, "is read-only") : 0;
}

static unsigned code_of_format(const char *format)
{
	if (!format)
		return DL_UINT;
	if (*format == '@' || *format == '=' || *format == '<')
		format++;
	if (*format == 'Z')
		return DL_COMPLEX;
	if (!format[0] || format[1])
		return DL_OPAQUE;
	if (strchr("efd", *format))
		return DL_FLOAT;
	if (strchr("bhilqn", *format))
		return DL_INT;
	if (strchr("BHILQN", *format))
		return DL_UINT;
	return *format == '?' ? DL_BOOL : DL_OPAQUE;
}

/* NumPy can't write the format of a type that was added to it, as ml_dtypes adds bfloat16. */
static bool is_added_bfloat16(PyObject *array)
{
	PyObject *dtype = PyObject_GetAttrString(array, "dtype");
	PyObject *name = dtype ? PyObject_Str(dtype) : NULL;
	bool found = name && PyUnicode_CompareWithASCIIString(name, "bfloat16") == 0;

	Py_XDECREF(name);
	Py_XDECREF(dtype);
	PyErr_Clear();
	return found;
}

static bool get_buffer(struct view *view, PyObject *array)
{
	Py_buffer *buffer = &view->buffer;

	if (!PyObject_CheckBuffer(array))
		return false;
	if (PyObject_GetBuffer(array, buffer, PyBUF_RECORDS_RO) == 0) {
		view->code = code_of_format(buffer->format);
	} else {
		PyErr_Clear();
		view->code = is_added_bfloat16(array) ? DL_BFLOAT : DL_OPAQUE;
		if (PyObject_GetBuffer(array, buffer, PyBUF_STRIDES)) {
			PyErr_Clear();
			buffer->obj = NULL;
			return false;
		}
	}
	view->data = buffer->buf;
	view->bytes = (size_t)buffer->len;
	view->bits = (unsigned)buffer->itemsize * 8;
	return true;
}

static bool is_host(int type)
{
	return type == DL_CPU || type == DL_CUDA_HOST || type == DL_ROCM_HOST;
}

/* Kernels may be writing managed memory, so it is copied in their stream's order too. */
static bool is_cuda(int type)
{
	return type == DL_CUDA || type == DL_CUDA_MANAGED;
}

static int check_device(int type, int id, const struct subject *subject)
{
	if (is_host(type) || is_cuda(type))
		return 0;
	return complain(subject,
			"is on a device that isn't CUDA's (DLPack's device type %d, number %d): "
			"copy it to the CPU first",
			type, id);
}

/* Gives DLPack's type of device. -1 raises. */
static int ask_device(PyObject *array, const struct subject *subject)
{
	int type, id;

	if (!PyObject_HasAttrString(array, "__dlpack_device__"))
		return DL_UNSAID;

	PyObject *device = PyObject_CallMethod(array, "__dlpack_device__", NULL);
	bool known = device && PyArg_Parse(device, "(ii)", &type, &id);

	Py_XDECREF(device);
	return known && !check_device(type, id, subject) ? type : -1;
}

int check_on_host(PyObject *array, const struct subject *subject)
{
	int type = ask_device(array, subject);

	if (is_cuda(type) || (type == DL_UNSAID && !PyObject_CheckBuffer(array) &&
			      PyObject_HasAttrString(array, "__cuda_array_interface__")))
		return complain(
			subject,
			"is on a GPU, but must be in host memory: copy it to the CPU first");
	return type < 0 ? -1 : 0;
}

/* The exporter has that stream wait for its own work on the array. */
static PyObject *call_exporter(PyObject *method, bool on_device, bool versioned)
{
	PyObject *none = PyTuple_New(0), *keywords;

	if (versioned && on_device)
		keywords = Py_BuildValue("{s(ii)si}", "max_version", 1, 0, "stream", LEGACY_STREAM);
	else if (versioned)
		keywords = Py_BuildValue("{s(ii)}", "max_version", 1, 0);
	else
		keywords =
			on_device ? Py_BuildValue("{si}", "stream", LEGACY_STREAM) : PyDict_New();

	PyObject *capsule = none && keywords ? PyObject_Call(method, none, keywords) : NULL;

	Py_XDECREF(keywords);
	Py_XDECREF(none);
	return capsule;
}

static PyObject *export_capsule(PyObject *array, bool on_device, const struct subject *subject)
{
	PyObject *method = PyObject_GetAttrString(array, "__dlpack__");

	if (!method) {
		PyErr_Clear();

		PyObject *name = name_of_type(array);

		if (name)
			PyErr_Format(PyExc_TypeError,
				     "%s must be an array with the buffer protocol, DLPack or the "
				     "CUDA array interface, not %S",
				     subject->argument, name);
		Py_XDECREF(name);
		return NULL;
	}

	PyObject *capsule = call_exporter(method, on_device, true);

	if (!capsule && PyErr_ExceptionMatches(PyExc_TypeError)) { /* from before version 1 */
		PyErr_Clear();
		capsule = call_exporter(method, on_device, false);
	}
	Py_DECREF(method);
	return capsule;
}

static bool measure(const struct dl_tensor *tensor, size_t *count)
{
	bool contiguous = true;

	*count = 1;
	for (int32_t axis = tensor->ndim - 1; axis >= 0; axis--) {
		if (tensor->strides && tensor->shape[axis] > 1)
			contiguous &= tensor->strides[axis] == (int64_t)*count;
		*count *= (size_t)tensor->shape[axis];
	}
	return contiguous || !*count;
}

/* PyTorch would export a negated view without its sign. */
static int check_sign(PyObject *array, const struct subject *subject)
{
	if (!PyObject_HasAttrString(array, "is_neg"))
		return 0;

	PyObject *answer = PyObject_CallMethod(array, "is_neg", NULL);
	int status = answer ? 0 : -1;

	if (answer == Py_True)
		status = complain(subject, "is a negated view; pass its resolve_neg()");
	Py_XDECREF(answer);
	return status;
}

/* The capsule is kept as it came, unconsumed, so that its own destructor frees the tensor. */
static int open_dlpack(struct view *view, PyObject *array, int device, bool writable,
		       const struct subject *subject)
{
	const struct dl_tensor *tensor;
	uint64_t flags = 0;
	size_t count;

	if (check_sign(array, subject) ||
	    !(view->holder = export_capsule(array, is_cuda(device), subject)))
		return -1;
	if (PyCapsule_IsValid(view->holder, "dltensor_versioned")) {
		const struct dl_versioned_tensor *versioned =
			PyCapsule_GetPointer(view->holder, "dltensor_versioned");

		if (versioned->major > 1)
			return complain(subject, "has version %u of DLPack, and kvlane knows 1",
					versioned->major);
		tensor = &versioned->tensor;
		flags = versioned->flags;
	} else if (PyCapsule_IsValid(view->holder, "dltensor")) {
		tensor = PyCapsule_GetPointer(view->holder, "dltensor");
	} else {
		return complain(subject, "gave no DLPack capsule");
	}

	bool contiguous = measure(tensor, &count);

	view->data = (void *)((uintptr_t)tensor->data + tensor->byte_offset);
	view->code = tensor->lanes == 1 ? tensor->code : DL_OPAQUE;
	view->bits = (unsigned)tensor->bits * tensor->lanes;
	view->bytes = count * view->bits / 8;
	view->on_device = is_cuda(tensor->device_type);
	view->stream = view->on_device ? (void *)LEGACY_STREAM : NULL;
	if (check_device(tensor->device_type, tensor->device_id, subject))
		return -1;
	return check_layout(contiguous, writable && flags & (DL_READ_ONLY | DL_IS_COPIED), subject);
}

static PyObject *describe(PyObject *array)
{
	static PyObject *module;

	if (!module && !(module = PyImport_ImportModule("kvlane._device")))
		return NULL;
	return PyObject_CallMethod(module, "describe", "(O)", array);
}

static int open_described(struct view *view, bool writable, const struct subject *subject)
{
	unsigned long long address, stream;
	Py_ssize_t size, itemsize;
	int contiguous, read_only;
	PyObject *owner;

	if (!PyArg_ParseTuple(view->holder, "OKnInKpp", &owner, &address, &size, &view->code,
			      &itemsize, &stream, &contiguous, &read_only))
		return -1;
	if (size < 0 || itemsize < 0 || __builtin_mul_overflow(size, itemsize, &view->bytes) ||
	    __builtin_mul_overflow(itemsize, 8, &view->bits) || (size && !address))
		return complain(subject, "has no valid address and size");
	view->data = (void *)(uintptr_t)address;
	view->on_device = true;
	view->stream = (void *)(uintptr_t)stream;
	return check_layout(contiguous, writable && read_only, subject);
}

/* The view must be zeroed before, and closed after even if this fails. */
int view_open(struct view *view, PyObject *array, bool writable, const struct subject *subject)
{
	if (get_buffer(view, array))
		return check_layout(PyBuffer_IsContiguous(&view->buffer, 'C'),
				    writable && view->buffer.readonly, subject);

	int device = ask_device(array, subject);

	if (device < 0)
		return -1;
	if (!is_host(device)) {
		if (!(view->holder = describe(array)))
			return -1;
		if (view->holder != Py_None)
			return open_described(view, writable, subject);
		Py_CLEAR(view->holder);
	}
	return open_dlpack(view, array, device, writable, subject);
}

int view_open_on_host(struct view *view, PyObject *array, bool writable,
		      const struct subject *subject)
{
	if (!PyObject_CheckBuffer(array) && check_on_host(array, subject))
		return -1;
	if (view_open(view, array, writable, subject))
		return -1;
	return view->on_device ? complain(subject, "must be in host memory") : 0;
}

/* An exporter's destructor may be Python code, which mustn't start with an exception set. */
void view_close(struct view *view)
{
	PyObject *type, *value, *traceback;

	if (!view->buffer.obj && !view->holder)
		return;
	PyErr_Fetch(&type, &value, &traceback);
	PyBuffer_Release(&view->buffer);
	Py_CLEAR(view->holder);
	PyErr_Restore(type, value, traceback);
}

/* ---- A view as a Python object, which keeps its array in place for as long as it lives ------- */

struct held_view {
	PyObject ob_base;
	struct view view;
	PyObject *element;
};

/* Such as "float32". Each name is made once. */
static PyObject *name_elements(const struct view *view, const struct subject *subject)
{
	enum { MAX_ELEMENT_BYTES = 32 };
	static PyObject *names[DL_BOOL + 1][MAX_ELEMENT_BYTES + 1];
	const char *family = family_of(view);

	if (!family || !view->bits || view->bits % 8 || view->bits > 8 * MAX_ELEMENT_BYTES) {
		complain(subject, "has elements of a type or byte order that kvlane lacks; to move "
				  "its bytes, view it as uint8");
		return NULL;
	}

	PyObject **name = &names[view->code][view->bits / 8];

	if (!*name)
		*name = view->code == DL_BOOL ? PyUnicode_FromString(family)
					      : PyUnicode_FromFormat("%s%u", family, view->bits);
	Py_XINCREF(*name);
	return *name;
}

static PyObject *held_view_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords))
{
	struct subject subject = {0};
	PyObject *array;
	int writable;

	if (!PyArg_ParseTuple(args, "Osp:View", &array, &subject.argument, &writable))
		return NULL;

	struct held_view *held = (struct held_view *)PyType_GenericAlloc(type, 0);

	if (held && (view_open(&held->view, array, writable, &subject) ||
		     !(held->element = name_elements(&held->view, &subject))))
		Py_CLEAR(held);
	return (PyObject *)held;
}

static void held_view_dealloc(struct held_view *held)
{
	view_close(&held->view);
	Py_XDECREF(held->element);
	free_object(held);
}

static PyObject *held_view_address(struct held_view *held, void *Py_UNUSED(closure))
{
	return PyLong_FromVoidPtr(held->view.data);
}

static PyObject *held_view_nbytes(struct held_view *held, void *Py_UNUSED(closure))
{
	return PyLong_FromSize_t(held->view.bytes);
}

static PyObject *held_view_size(struct held_view *held, void *Py_UNUSED(closure))
{
	return PyLong_FromSize_t(held->view.bytes / (held->view.bits / 8));
}

static PyObject *held_view_element(struct held_view *held, void *Py_UNUSED(closure))
{
	Py_INCREF(held->element);
	return held->element;
}

static PyObject *held_view_on_device(struct held_view *held, void *Py_UNUSED(closure))
{
	return PyBool_FromLong(held->view.on_device);
}

static PyObject *held_view_stream(struct held_view *held, void *Py_UNUSED(closure))
{
	return PyLong_FromVoidPtr(held->view.stream);
}

static PyGetSetDef held_view_attributes[] = {
	{.name = "address", .get = (getter)held_view_address},
	{.name = "element", .get = (getter)held_view_element},
	{.name = "nbytes", .get = (getter)held_view_nbytes},
	{.name = "on_device", .get = (getter)held_view_on_device},
	{.name = "size", .get = (getter)held_view_size},
	{.name = "stream", .get = (getter)held_view_stream},
	{0},
};

static PyType_Slot view_slots[] = {
	{Py_tp_new, held_view_new},
	{Py_tp_dealloc, held_view_dealloc},
	{Py_tp_getset, held_view_attributes},
	{0},
};

PyType_Spec view_type_spec = {TYPE("View", struct held_view), .slots = view_slots};
