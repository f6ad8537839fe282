// The library that GGML_BACKEND_PATH names. It starts Python, and hands ggml what twinyoke.ggml.embedded makes.
// It needs no headers but libc's. library.py defines LIBPYTHON and EXECUTABLE.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stddef.h>
#include <stdio.h>
#include <unistd.h>

#define CALL(name, result, ...) ((result (*)(__VA_ARGS__)) dlsym(RTLD_DEFAULT, #name))

static void * refuse(const char * cause) {
    fprintf(stderr, "twinyoke: the backend is not loaded (%s); run `twinyoke ggml library` again\n", cause);
    return NULL;
}

void * ggml_backend_init(void) {
    static void * registry;
    Dl_info caller;
    if (registry) {
        return NULL;  // Some programs load their backends twice. A second device would do the same work.
    }
    if (!dladdr(__builtin_return_address(0), &caller)) {
        return refuse("its caller is unknown");
    }
    // Global, because Python's extension modules take their symbols from the process.
    if (!dlsym(RTLD_DEFAULT, "Py_IsInitialized") && !dlopen(LIBPYTHON, RTLD_NOW | RTLD_GLOBAL)) {
        return refuse(dlerror());
    }
    if (!CALL(Py_IsInitialized, int, void)()) {
        if (access(EXECUTABLE, X_OK)) {
            return refuse("the Python that built it is gone");
        }
        // Python finds its virtual environment from this name.
        CALL(Py_SetProgramName, void, wchar_t *)(CALL(Py_DecodeLocale, wchar_t *, const char *, size_t *)(EXECUTABLE, NULL));
        CALL(Py_InitializeEx, void, int)(0);  // Signals stay the program's.
        CALL(PyEval_SaveThread, void *, void)();
    }

    int lock = CALL(PyGILState_Ensure, int, void)();
    void * module = CALL(PyImport_ImportModule, void *, const char *)("twinyoke.ggml.embedded");
    void * address = module
        ? CALL(PyObject_CallMethod, void *, void *, const char *, const char *, ...)(module, "start", "y", caller.dli_fname)
        : NULL;
    if (address) {
        registry = CALL(PyLong_AsVoidPtr, void *, void *)(address);
    } else {
        CALL(PyErr_Print, void, void)();
        refuse("Python raised the error above");
    }
    CALL(PyGILState_Release, void, int)(lock);
    return registry;
}
