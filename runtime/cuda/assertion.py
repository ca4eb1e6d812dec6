"""The kernel that ends a captured call which can fault. Python never sees a replay, so it stops the GPU as torch does.

It is PTX, which the driver assembles for any card. Its one argument is the address of the status record.
"""

ENTRY = "assert_no_fault"
_TEXTS = {
    "file": "hybrid",
    "function": "a kernel in a CUDA graph",
    "message": "no index is out of range, and no other check fails (call it outside the graph to see which)",
}
_DECLARATIONS = "\n".join(
    f".global .align 1 .b8 {name}[{len(text) + 1}] = {{{', '.join(map(str, text.encode()))}, 0}};"
    for name, text in _TEXTS.items()
)
PTX = f"""
.version 6.3
.target sm_75
.address_size 64

.extern .func __assertfail(.param .b64 message, .param .b64 file, .param .b32 line, .param .b64 name, .param .b64 size);
{_DECLARATIONS}

.visible .entry {ENTRY}(.param .u64 status)
{{
    .reg .pred %p<1>;
    .reg .b64 %rd<5>;
    ld.param.u64 %rd0, [status];
    ld.global.u64 %rd1, [%rd0];
    setp.eq.u64 %p0, %rd1, 0;
    @%p0 bra DONE;
    cvta.global.u64 %rd2, message;
    cvta.global.u64 %rd3, file;
    cvta.global.u64 %rd4, function;
    {{
    .param .b64 param0;
    .param .b64 param1;
    .param .b32 param2;
    .param .b64 param3;
    .param .b64 param4;
    st.param.b64 [param0], %rd2;
    st.param.b64 [param1], %rd3;
    st.param.b32 [param2], 0;
    st.param.b64 [param3], %rd4;
    st.param.b64 [param4], 1;
    call.uni __assertfail, (param0, param1, param2, param3, param4);
    }}
DONE:
    ret;
}}
""".encode()
