//! Reading a user's text as exactly one SQL expression over named inputs.

use std::ffi::c_int;
use std::ptr::null_mut;

use pgrx::pg_sys::{self, Node, NodeTag, Oid};

use crate::error::{Result, failure};
use crate::pg::{memory, sys, text, transaction};

pub struct Input<'a> {
    pub name: &'a str,
    pub data_type: Oid,
}

pub struct Expression {
    /// The server's own spelling of it. `$1` is the text of the first input that it uses, and so on.
    pub sql: String,
    /// The places of those inputs.
    pub inputs: Vec<usize>,
    /// `None` for a bare literal, which takes any type.
    pub data_type: Option<Oid>,
    pub is_immutable: bool,
}

struct Scope<'a> {
    inputs: &'a [Input<'a>],
    used: Vec<usize>,
    /// Each input is to be a cast from a parameter of type text.
    is_from_text: bool,
}

unsafe fn cast(
    state: *mut pg_sys::ParseState,
    node: *mut Node,
    to: Oid,
    context: pg_sys::CoercionContext::Type,
) -> *mut Node {
    let form = pg_sys::CoercionForm::COERCE_EXPLICIT_CAST;
    // SAFETY: the caller passes an expression that has been analyzed in this state.
    unsafe {
        sys::coerce_to_target_type(
            state,
            node,
            pg_sys::exprType(node),
            to,
            -1,
            context,
            form,
            -1,
        )
    }
}

#[pgrx::pg_guard]
unsafe extern "C-unwind" fn find_input(
    state: *mut pg_sys::ParseState,
    reference: *mut pg_sys::ColumnRef,
) -> *mut Node {
    // SAFETY: `analyze` keeps the scope alive while the server calls this, and a field that is tagged
    // as a string is one.
    unsafe {
        let scope = &mut *(*state).p_ref_hook_state.cast::<Scope>();
        let name = match memory::cells((*reference).fields) {
            [only] if (*only.ptr_value.cast::<Node>()).type_ == NodeTag::T_String => {
                text::from_server_c(pg_sys::NameListToString((*reference).fields))
            }
            _ => None,
        };
        let Some(place) = scope
            .inputs
            .iter()
            .position(|it| Some(it.name) == name.as_deref())
        else {
            return null_mut();
        };
        if !scope.used.contains(&place) {
            scope.used.push(place);
        }
        let data_type = scope.inputs[place].data_type;
        let given = if scope.is_from_text {
            pg_sys::TEXTOID
        } else {
            data_type
        };
        let parameter = pg_sys::palloc0(size_of::<pg_sys::Param>()).cast::<pg_sys::Param>();
        (*parameter).xpr.type_ = NodeTag::T_Param;
        (*parameter).paramkind = pg_sys::ParamKind::PARAM_EXTERN;
        (*parameter).paramid =
            scope.used.iter().take_while(|&&it| it != place).count() as c_int + 1;
        ((*parameter).paramtype, (*parameter).paramtypmod) = (given, -1);
        (*parameter).paramcollid = pg_sys::get_typcollation(given);
        cast(
            state,
            parameter.cast(),
            data_type,
            pg_sys::CoercionContext::COERCION_EXPLICIT,
        )
    }
}

/// The grammar of an expression is that of a SELECT without the word, so all else must be absent.
unsafe fn lone_expression(statements: *mut pg_sys::List) -> Option<*mut Node> {
    // SAFETY: in this mode the parser gives one raw statement, which holds a SELECT.
    unsafe {
        let [statement] = memory::cells(statements) else {
            return None;
        };
        let select = &*(*statement.ptr_value.cast::<pg_sys::RawStmt>())
            .stmt
            .cast::<pg_sys::SelectStmt>();
        let lists = [
            select.distinctClause,
            select.fromClause,
            select.groupClause,
            select.windowClause,
            select.sortClause,
            select.lockingClause,
        ];
        let nodes = [
            select.whereClause,
            select.havingClause,
            select.limitOffset,
            select.limitCount,
        ];
        let [target] = memory::cells(select.targetList) else {
            return None;
        };
        let target = &*target.ptr_value.cast::<pg_sys::ResTarget>();
        let is_bare = lists.iter().all(|it| it.is_null()) && nodes.iter().all(|it| it.is_null());
        (is_bare && target.name.is_null()).then_some(target.val)
    }
}

/// It runs none of the expression. The result is cast to `column_type`, if an assignment could do so.
/// What the server finds wrong is raised.
pub fn analyze(source: &str, inputs: &[Input], column_type: Option<Oid>) -> Result<Expression> {
    transaction::require("parsing an expression")?;
    let source = text::to_server_c(source)?;
    // SAFETY: there is a transaction. Each tree lives in the scratch memory, and is analyzed once.
    memory::scratch(|| unsafe {
        let transform = |scope: &mut Scope| {
            let raw = sys::raw_parser(
                source.as_ptr(),
                pg_sys::RawParseMode::RAW_PARSE_PLPGSQL_EXPR,
            );
            let raw = lone_expression(raw).ok_or_else(|| {
                failure!(
                    ERRCODE_SYNTAX_ERROR,
                    "Leave out the rest.",
                    "it is not one expression"
                )
            })?;
            let state = pg_sys::make_parsestate(null_mut());
            (*state).p_pre_columnref_hook = Some(find_input);
            (*state).p_ref_hook_state = (&raw mut *scope).cast();
            let kind = pg_sys::ParseExprKind::EXPR_KIND_ALTER_COL_TRANSFORM;
            Ok::<_, crate::Error>((state, sys::transformExpr(state, raw, kind)))
        };
        let mut scope = Scope {
            inputs,
            used: Vec::new(),
            is_from_text: false,
        };
        let (_, typed) = transform(&mut scope)?;
        scope.is_from_text = true;
        let (state, mut node) = transform(&mut scope)?;
        if let Some(to) = column_type {
            let assigned = cast(
                state,
                node,
                to,
                pg_sys::CoercionContext::COERCION_ASSIGNMENT,
            );
            node = if assigned.is_null() { node } else { assigned };
        }
        let sql = sys::deparse_expression(node, null_mut(), false, true);
        Ok(Expression {
            sql: text::from_server_c(sql).unwrap_or_default(),
            inputs: scope.used,
            data_type: Some(pg_sys::exprType(typed)).filter(|&it| it != pg_sys::UNKNOWNOID),
            is_immutable: !pg_sys::contain_mutable_functions(typed),
        })
    })
}
