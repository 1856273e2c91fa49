import javassist.CannotCompileException;
import javassist.ClassPool;
import javassist.CtClass;
import javassist.expr.ExprEditor;
import javassist.expr.NewExpr;

/**
 * Writes copies of classes in which new InetSocketAddress(port), which means every interface,
 * means loopback. RocketMQ has no setting that does this for all of its ports.
 *
 * <p>Arguments: the output folder, then the names of the classes.
 */
public class Loopback extends ExprEditor {
    private boolean found;

    @Override
    public void edit(NewExpr expr) throws CannotCompileException {
        if (expr.getClassName().equals("java.net.InetSocketAddress") && expr.getSignature().equals("(I)V")) {
            expr.replace("$_ = new java.net.InetSocketAddress(\"127.0.0.1\", $1);");
            found = true;
        }
    }

    public static void main(String[] args) throws Exception {
        for (int i = 1; i < args.length; i++) {
            CtClass type = ClassPool.getDefault().get(args[i]);
            Loopback editor = new Loopback();
            type.instrument(editor);
            if (!editor.found) {
                throw new IllegalStateException("cannot keep " + args[i] + " on loopback");
            }
            type.writeFile(args[0]);
        }
    }
}
