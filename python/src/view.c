/* Finds an array's memory and element type, by the buffer protocol or by DLPack. */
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
enum { DL_CPU = 1, DL_CUDA_HOST = 3, DL_ROCM_HOST = 11 };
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
		fail(-EINVAL, "%s of key \"%U\": %s %U", subject->op, subject->key,
		     subject->argument, fault);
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

static int check_device(int type, int id, const struct subject *subject)
{
	if (type == DL_CPU || type == DL_CUDA_HOST || type == DL_ROCM_HOST)
		return 0;
	return complain(subject,
			"is on a GPU or another device (DLPack's device type %d, number %d), but "
			"kvlane moves host memory only: copy it to the CPU first",
			type, id);
}

int check_on_host(PyObject *array, const struct subject *subject)
{
	int type, id;

	if (!PyObject_HasAttrString(array, "__dlpack_device__"))
		return 0;

	PyObject *device = PyObject_CallMethod(array, "__dlpack_device__", NULL);
	bool known = device && PyArg_Parse(device, "(ii)", &type, &id);

	Py_XDECREF(device);
	return known ? check_device(type, id, subject) : -1;
}

static PyObject *export_capsule(PyObject *array, const struct subject *subject)
{
	PyObject *method = PyObject_GetAttrString(array, "__dlpack__");

	if (!method) {
		PyErr_Clear();

		PyObject *name = name_of_type(array);

		if (name)
			PyErr_Format(
				PyExc_TypeError,
				"%s must be an array with the buffer protocol or DLPack, not %S",
				subject->argument, name);
		Py_XDECREF(name);
		return NULL;
	}

	PyObject *none = PyTuple_New(0);
	PyObject *keywords = none ? Py_BuildValue("{s(ii)}", "max_version", 1, 0) : NULL;
	PyObject *capsule = keywords ? PyObject_Call(method, none, keywords) : NULL;

	if (!capsule && PyErr_ExceptionMatches(PyExc_TypeError)) { /* from before version 1 */
		PyErr_Clear();
		capsule = PyObject_CallNoArgs(method);
	}
	Py_XDECREF(keywords);
	Py_XDECREF(none);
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

/* The capsule is kept as it came, unconsumed, so that its own destructor frees the tensor. */
static int open_dlpack(struct view *view, PyObject *array, bool writable,
		       const struct subject *subject)
{
	const struct dl_tensor *tensor;
	uint64_t flags = 0;
	size_t count;

	if (check_on_host(array, subject) || !(view->capsule = export_capsule(array, subject)))
		return -1;
	if (PyCapsule_IsValid(view->capsule, "dltensor_versioned")) {
		const struct dl_versioned_tensor *versioned =
			PyCapsule_GetPointer(view->capsule, "dltensor_versioned");

		if (versioned->major > 1)
			return complain(subject, "has version %u of DLPack, and kvlane knows 1",
					versioned->major);
		tensor = &versioned->tensor;
		flags = versioned->flags;
	} else if (PyCapsule_IsValid(view->capsule, "dltensor")) {
		tensor = PyCapsule_GetPointer(view->capsule, "dltensor");
	} else {
		return complain(subject, "gave no DLPack capsule");
	}

	bool contiguous = measure(tensor, &count);

	view->data = (void *)((uintptr_t)tensor->data + tensor->byte_offset);
	view->code = tensor->lanes == 1 ? tensor->code : DL_OPAQUE;
	view->bits = (unsigned)tensor->bits * tensor->lanes;
	view->bytes = count * view->bits / 8;
	if (check_device(tensor->device_type, tensor->device_id, subject))
		return -1;
	return check_layout(contiguous, writable && flags & (DL_READ_ONLY | DL_IS_COPIED), subject);
}

/* The view must be zeroed before, and closed after even if this fails. */
int view_open(struct view *view, PyObject *array, bool writable, const struct subject *subject)
{
	if (!get_buffer(view, array))
		return open_dlpack(view, array, writable, subject);
	return check_layout(PyBuffer_IsContiguous(&view->buffer, 'C'),
			    writable && view->buffer.readonly, subject);
}

/* An exporter's destructor may be Python code, which mustn't start with an exception set. */
void view_close(struct view *view)
{
	PyObject *type, *value, *traceback;

	if (!view->buffer.obj && !view->capsule)
		return;
	PyErr_Fetch(&type, &value, &traceback);
	PyBuffer_Release(&view->buffer);
	Py_CLEAR(view->capsule);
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

static PyGetSetDef held_view_attributes[] = {
	{.name = "address", .get = (getter)held_view_address},
	{.name = "element", .get = (getter)held_view_element},
	{.name = "nbytes", .get = (getter)held_view_nbytes},
	{.name = "size", .get = (getter)held_view_size},
	{0},
};

static PyType_Slot view_slots[] = {
	{Py_tp_new, held_view_new},
	{Py_tp_dealloc, held_view_dealloc},
	{Py_tp_getset, held_view_attributes},
	{0},
};

PyType_Spec view_type_spec = {TYPE("View", struct held_view), .slots = view_slots};
