// Prints one release's entry of offsets.rs, from its headers. scripts/cpython-offsets builds and runs it for each.
#define Py_BUILD_CORE 1
#include <Python.h>

#include <frameobject.h>
#include <internal/pycore_interp.h>
#include <internal/pycore_runtime.h>
#include <stddef.h>
#if PY_MINOR_VERSION >= 11
#include <internal/pycore_frame.h>
#endif

#define SHOW(name, value) printf("            %s: %zu,\n", #name, (size_t)(value))
#if PY_MINOR_VERSION >= 13
#define FIELD(name, type, field, published) SHOW(name, offsetof(_Py_DebugOffsets, published))
#else
#define FIELD(name, type, field, published) SHOW(name, offsetof(type, field))
#endif

int main(void) {
  printf("        %d => Offsets {\n", PY_MINOR_VERSION);
  FIELD(interpreters, _PyRuntimeState, interpreters.head, runtime_state.interpreters_head);
  FIELD(interpreter_next, PyInterpreterState, next, interpreter_state.next);
#if PY_MINOR_VERSION >= 11
  FIELD(interpreter_threads, PyInterpreterState, threads.head, interpreter_state.threads_head);
#else
  FIELD(interpreter_threads, PyInterpreterState, tstate_head, );
#endif
  FIELD(thread_next, PyThreadState, next, thread_state.next);
  FIELD(thread_id, PyThreadState, thread_id, thread_state.thread_id);
#if PY_MINOR_VERSION == 10
  FIELD(thread_cframe, PyThreadState, cframe, );
  FIELD(cframe_previous, CFrame, previous, );
#elif PY_MINOR_VERSION == 11 || PY_MINOR_VERSION == 12
  FIELD(thread_cframe, PyThreadState, cframe, );
  FIELD(cframe_previous, _PyCFrame, previous, );
  FIELD(cframe_frame, _PyCFrame, current_frame, );
#endif
#if PY_MINOR_VERSION <= 10 || PY_MINOR_VERSION >= 13
  FIELD(thread_frame, PyThreadState, frame, thread_state.current_frame);
#endif
#if PY_MINOR_VERSION <= 10
  FIELD(frame_previous, PyFrameObject, f_back, );
  FIELD(frame_code, PyFrameObject, f_code, );
  FIELD(frame_instruction, PyFrameObject, f_lasti, );
  FIELD(code_name, PyCodeObject, co_name, );
#else
  FIELD(frame_previous, _PyInterpreterFrame, previous, interpreter_frame.previous);
  FIELD(frame_code, _PyInterpreterFrame, f_code, interpreter_frame.executable);
  FIELD(frame_instruction, _PyInterpreterFrame, prev_instr, interpreter_frame.instr_ptr);
  FIELD(code_name, PyCodeObject, co_qualname, code_object.qualname);
  FIELD(code_instructions, PyCodeObject, co_code_adaptive, code_object.co_code_adaptive);
#endif
#if PY_MINOR_VERSION == 11
  FIELD(frame_mark, _PyInterpreterFrame, is_entry, );
#elif PY_MINOR_VERSION >= 12
  FIELD(frame_mark, _PyInterpreterFrame, owner, interpreter_frame.owner);
#endif
#if PY_MINOR_VERSION == 9
  FIELD(code_lines, PyCodeObject, co_lnotab, );
#else
  FIELD(code_lines, PyCodeObject, co_linetable, code_object.linetable);
#endif
  FIELD(code_file, PyCodeObject, co_filename, code_object.filename);
  FIELD(code_first_line, PyCodeObject, co_firstlineno, code_object.firstlineno);
  FIELD(object_type, PyObject, ob_type, pyobject.ob_type);
  FIELD(type_name, PyTypeObject, tp_name, type_object.tp_name);
  FIELD(bytes_size, PyBytesObject, ob_base.ob_size, bytes_object.ob_size);
  FIELD(bytes_data, PyBytesObject, ob_sval, bytes_object.ob_sval);
  FIELD(text_length, PyASCIIObject, length, unicode_object.length);
  FIELD(text_state, PyASCIIObject, state, unicode_object.state);
#if PY_MINOR_VERSION >= 13
  FIELD(text_data, , , unicode_object.asciiobject_size);
#else
  SHOW(text_data, sizeof(PyASCIIObject));
#endif
#if PY_MINOR_VERSION == 11
  FIELD(interpreter_modules, PyInterpreterState, modules, );
#elif PY_MINOR_VERSION >= 12
  FIELD(interpreter_modules, PyInterpreterState, imports.modules, interpreter_state.imports_modules);
#endif
#if PY_MINOR_VERSION >= 11 && PY_MINOR_VERSION != 13
  FIELD(generator_frame, PyGenObject, gi_iframe, gen_object.gi_iframe);
  FIELD(generator_state, PyGenObject, gi_frame_state, gen_object.gi_frame_state);
  FIELD(frame_locals, _PyInterpreterFrame, localsplus, interpreter_frame.localsplus);
  FIELD(frame_top, _PyInterpreterFrame, stacktop, interpreter_frame.stackpointer);
#endif
  printf("            ..Offsets::default()\n        },\n");
}
